"""Real git repositories."""

import subprocess


def git(folder, *arguments):
    argv = ["git", "-c", "user.name=relay", "-c", "user.email=relay@a.test", "-C", folder, *arguments]
    subprocess.run(argv, env={"PATH": "/usr/bin:/bin"}, check=True, capture_output=True)


def make_repository(folder, remote=None):
    folder.mkdir(exist_ok=True)
    git(folder, "init", "-b", "trunk")
    git(folder, "commit", "--allow-empty", "-m", "Begin")
    if remote:
        git(folder, "remote", "add", "origin", remote)
    return folder
