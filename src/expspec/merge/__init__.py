"""`expspec merge`: writing merged models."""
