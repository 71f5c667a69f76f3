"""Image size limits and frozen vision modules, inside the job."""
