"""Live sessions: their memory layout, their updates and their stored records."""
