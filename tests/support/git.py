"""Real git repositories."""

import subprocess

_SETTINGS = ("user.name=t", "user.email=t@example.invalid", "commit.gpgsign=false", "protocol.file.allow=always")


def git(folder, *arguments):
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    done = subprocess.run(["git", "-C", folder, *settings, *arguments], check=True, capture_output=True, text=True)
    return done.stdout.strip()


def commit(project):
    git(project.folder, "add", "-A")
    git(project.folder, "commit", "-q", "--allow-empty", "-m", "Change")
    return git(project.folder, "rev-parse", "HEAD")
