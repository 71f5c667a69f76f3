"""The part of a smoke test that runs inside the job. Bundles start it as `python -m expspec.runtime.smoke`."""
