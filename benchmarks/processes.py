"""Measures a command with GNU time. A direct child would inherit this process's peak memory."""

import subprocess
from typing import NamedTuple


class ResourceUsage(NamedTuple):
    seconds: float
    megabytes: float
    cores: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB, {self.cores:.2f} cores busy"


def measure_command(command: list) -> ResourceUsage:
    timed = ["/usr/bin/time", "-f", "%e %M %U %S", *command]
    result = subprocess.run(timed, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    seconds, kilobytes, user, system = map(float, result.stderr.splitlines()[-1].split())
    return ResourceUsage(seconds, kilobytes * 1024 / 1e6, (user + system) / seconds)
