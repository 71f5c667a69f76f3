"""The ways to start a job."""
