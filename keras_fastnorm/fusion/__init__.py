"""From layers to roles, by patterns to blocks and a plan, and running that."""
