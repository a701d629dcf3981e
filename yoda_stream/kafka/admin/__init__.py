"""Topics, ACLs and cluster diagnostics."""
