"""`yoda-stream` with a low file descriptor limit."""

import resource

from yoda_stream.cli import main

DESCRIPTOR_LIMIT = 256

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT))
    main()
