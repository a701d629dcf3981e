"""The worker process: its Faust app, agents, partitions and web server."""
