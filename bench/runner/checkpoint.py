"""The results so far, in a file that survives a crash. A new process resumes from it."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from ..cases.peers import is_peer


class Job(NamedTuple):
    call: str
    configuration: str
    implementation: str
    clock: str


def remove_directories(text):
    """Reduce the paths in `text` to file names, so that published results name no local directory."""
    return re.sub(r"[^\s'\"=(]*/", "", text)


class Checkpoint:
    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()
        entries = map(json.loads, self.path.read_text().splitlines())
        self.results = {Job(*job): result for job, result in entries}  # a result is empty while its job runs

    def record_result(self, job, result):
        self.results[job] = result
        with self.path.open("a") as file:
            file.write(json.dumps([job, result]) + "\n")

    def record_failure(self, job, message, is_fatal):
        """A failure is fatal if the process has to be restarted."""
        self.record_result(job, {"error": remove_directories(message.partition("\n")[0])[:200], "is_fatal": is_fatal})

    @property
    def running_job(self):
        return next((job for job, result in self.results.items() if not result), None)

    def should_skip(self, job):
        """Restarts are slow: a fatal failure excludes an implementation from its call, and two exclude a peer."""
        failed_jobs = [
            other
            for other, result in self.results.items()
            if "error" in result and other.implementation == job.implementation
        ]
        fatal_jobs = [other for other in failed_jobs if self.results[other]["is_fatal"]]
        return (
            job in self.results
            or any(other.configuration == job.configuration for other in failed_jobs)
            or any(other.call == job.call for other in fatal_jobs)
            or (len(fatal_jobs) >= 2 and is_peer(job.implementation))
        )
