"""The overlong penalty and dynamic sampling, inside the job."""
