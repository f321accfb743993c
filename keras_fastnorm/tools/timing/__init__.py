"""Stock against fused: paired timings, and where a step's time goes."""
