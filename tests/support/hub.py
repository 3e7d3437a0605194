"""As much of the Hugging Face Hub as its file system needs, for the one data set `org/set`."""

import hashlib
import json
import re
from urllib.parse import unquote, urlsplit

from tests.support import web


class Hub(web.Server):
    def __init__(self, folder):
        super().__init__(folder, _Handler)
        self.head = None

    def commit(self, files):
        self.head = hashlib.sha1(repr(files).encode()).hexdigest()
        for name, contents in files.items():
            (path := self.folder / self.head / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)


class _Handler(web.Handler):
    def answer(self):
        url = urlsplit(self.path)
        found = re.fullmatch(r"(?:/api)?/datasets/org/set(?:/(\w+)/(\w+)/?(.*))?", unquote(url.path))
        action, revision, name = found.groups("") if found else ("none", "", "")
        root = self.server.folder / (self.server.head if revision in ("", "main") else revision)
        if action in ("", "revision"):
            self.send(200, json.dumps({"id": "org/set", "sha": root.name}).encode(), {})
        elif action == "resolve" and (root / name).is_file():
            self.send_file(root / name)
        elif action == "tree" and (root / name).is_dir():
            paths = (root / name).glob("**/*" if "recursive=true" in url.query.lower() else "*")
            self.send(200, json.dumps([_describe(root, path) for path in paths]).encode(), {})
        else:
            self.send(404, b"{}", {"X-Error-Code": "EntryNotFound" if found else "RepoNotFound"})


def _describe(root, path):
    contents = path.read_bytes() if path.is_file() else b""
    return {
        "type": "file" if path.is_file() else "directory",
        "path": str(path.relative_to(root)),
        "size": len(contents),
        "oid": hashlib.sha1(contents).hexdigest(),
    }
