import subprocess
import sys

WORKER = """
import os
from kbp_core.processes import open_worker_streams
requests, replies = open_worker_streams()
print("from a library", flush=True)
replies.write(os.read(0, 10) + b"|" + requests.readline())
replies.flush()
"""


def test_a_workers_standard_streams_are_detached_from_its_messages():
    result = subprocess.run(
        [sys.executable, "-c", WORKER], input=b"request\n", capture_output=True, check=True
    )
    assert (result.stdout, result.stderr.strip()) == (b"|request\n", b"from a library")
