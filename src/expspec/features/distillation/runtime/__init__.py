"""Scoring the student's completions with teachers, inside the job."""
