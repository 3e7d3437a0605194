"""Listing each kind of fsspec file system, and telling one version of a file there from another."""

import os
import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from gpu_shuffle.common.digests import digest
from gpu_shuffle.sources.files import local, urls
from gpu_shuffle.sources.files.base import File
from gpu_shuffle.sources.files.client import Client
from gpu_shuffle.sources.files.remote import RemoteFile, no_ranges, plain_stamp
from gpu_shuffle.sources.files.storage import WILDCARD, Entry, Storage

# The first that a file has is in its cache key, so new ones go last.
_STAMPS = (
    *("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "Last-Modified", "created"),
    *("blob_id", "xet_hash", "CRC", "modify", "Content-MD5", "Digest"),
)
_UNIQUE_STAMPS = {"ETag", "etag", "generation", "blob_id", "xet_hash"}
"""In an object store, these tell a file from any other, wherever that is."""
_OBJECT_STORES = {"s3", "gcs", "abfs", "hf", "memory"}
_PROBED_BYTES = 16 << 20
_HTML = re.compile(
    rb"(\xef\xbb\xbf)?\s*<(!doctype html|!--|\?xml|html|head|meta|body|pre|title|h1|ul|a )", re.IGNORECASE
)


class RemoteStorages:
    """Opens the URLs of one listing."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._commits: dict[str, str] = {}

    def open(self, url: str) -> tuple[Storage, str]:
        """The URL's file system, and its path there."""
        from fsspec.archive import AbstractArchiveFileSystem  # noqa: PLC0415 - Only remote files need it.

        inner, chained, outer = url.rpartition("::")
        if chained and not urls.is_url(outer):  # A worker, or this process later, may be in another folder.
            url = f"{inner}::{local.locate(outer)[0]}" if os.path.exists(local.locate(outer)[0]) else url
        client = Client(url, self._options)
        path = client.path if urls.is_http(client.path) and "?" in client.path else client.path.rstrip("/")
        if isinstance(client.system, AbstractArchiveFileSystem):
            return _Archive(client, self._archive(client.system.storage_options)), path.lstrip("/")
        if urls.is_http(path):
            return _Http(client), path
        if "hf" in client.protocols and (hub := _Hub.at(client, path, self._commits)):
            return hub, hub.pinned(path)
        return (_ObjectStore if client.protocols & _OBJECT_STORES else _Remote)(client), path

    @staticmethod
    def _archive(options: Mapping[str, Any]) -> File | None:
        """The file that an archive's file system has open, unless it was given as an object."""
        path, protocol = options.get("fo"), options.get("target_protocol")
        if not isinstance(path, str | os.PathLike):
            return None
        url = os.fspath(path)
        if protocol not in (None, "file", "local") and not (urls.is_http(url) and protocol.startswith("http")):
            url = f"{protocol}://{url}"
        if not urls.is_url(url):
            return local.LocalStorage().file(local.locate(url)[0])
        inner = options.get("target_options") or {}
        if protocol in ("simplecache", "filecache", "blockcache") and "target_protocol" in inner:
            return RemoteStorages._archive(inner)
        storage, path = RemoteStorages(inner).open(url)
        return storage.file(path)


class _Remote(Storage):
    threads = 16
    _fresh = True
    """Whether fsspec's own cache of listings must be passed over."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = client
        self._infos: dict[str, dict[str, Any] | None] = {}
        self._invalidated = False

    def name(self, path: str) -> str:
        system = self._client.system
        name, options = urls.public(system.unstrip_protocol(path)), system.storage_options
        if host := options.get("host"):
            port = f":{options['port']}" if options.get("port") else ""
            return name.replace(":///" if path else "://", f"://{urls.public(f'x://{host}')[4:]}{port}/", 1)
        return name

    def file(self, path: str) -> File | None:
        info = self._info(path)
        return self._file(path, info) if info and info["type"] == "file" else None

    def is_folder(self, path: str) -> bool:
        info = self._info(path)
        return info is not None and info["type"] == "directory"

    def missing(self, path: str) -> str:
        return "Check the URL and storage_options."

    def _info(self, path: str) -> dict[str, Any] | None:
        if path not in self._infos:
            self._infos[path] = self._client.info(self.name(path), path or "/", fresh=self._fresh)
        return self._infos[path]

    def _ask(self, method: str, folder: str, **options: Any) -> list[dict[str, Any]]:
        """What `ls` or `find` gives."""

        def request(system: Any) -> Any:
            if self._fresh and not self._invalidated:
                system.invalidate_cache()
                self._invalidated = True
            return getattr(system, method)(folder or system.root_marker, detail=True, **options)

        try:
            found = self._client.call(self.name(folder), request)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [{**info, "name": path} for path, info in found.items()] if isinstance(found, dict) else list(found)

    def _list(self, folder: str) -> list[Entry]:
        return [self._entry(info) for info in self._ask("ls", folder) if info["name"].rstrip("/") != folder]

    def _entry(self, listed: dict[str, Any]) -> Entry:
        path = listed["name"].rstrip("/")
        # A listing describes a link, and a look-up what it leads to.
        is_link = listed["type"] not in ("file", "directory") or listed.get("islink")
        info = self._info(path) if is_link else listed
        if info is None:
            return Entry(path, "broken link")
        if info["type"] == "directory" or listed["name"].endswith("/"):
            return Entry(path, "folder")
        self._infos[path] = info
        return Entry(path, "file")

    def _file(self, path: str, info: Mapping[str, Any]) -> RemoteFile:
        name, size = self.name(path), info.get("size")
        if size is None:
            raise ValueError(
                f"The server does not give the size of {name}, so it cannot be read in parts. Download it."
            )
        stamp = next(((key, plain_stamp(info[key])) for key in _STAMPS if info.get(key)), None)
        # With nothing to show a change, no earlier run's cache can be trusted.
        version = f"{size}:{stamp[1] if stamp else uuid.uuid4()}"
        is_unique = stamp and stamp[0] in _UNIQUE_STAMPS and not urls.is_http(path)
        if not is_unique and (address := urls.address(path, self._client.system.storage_options)):
            version += f":{digest(address)}"
        file = RemoteFile(name, size, version, self._client, path, stamp)
        if generation := info.get("generation"):  # On GCS the ETag changes with an object's metadata too.
            return replace(file, stamp=("generation", str(generation)), stable=f"{size}:{generation}")
        return file


class _ObjectStore(_Remote):
    """One request lists everything below a folder."""

    def enclosing(self, folder: str) -> list[str]:
        # Above the buckets, a look for a table's log would ask for a stranger's bucket.
        return [path for path in super().enclosing(folder) if path or self._client.system.root_marker]

    def walk(self, folder: str) -> Iterator[Entry]:
        self._list_below(folder)
        return super().walk(folder)

    def _descend(self, folder: str, root: str) -> Iterator[Entry]:
        return self.walk(folder)

    def _candidates(self, folder: str, pattern: str) -> list[Entry]:
        prefix = WILDCARD.split(pattern)[0]
        if prefix in ("", pattern) or not folder or folder in self._listed or "s3" not in self._client.protocols:
            return self.children(folder)
        return self._tree(folder, self._ask("find", folder, prefix=prefix))  # The rest of the folder may be huge.

    def _list_below(self, folder: str) -> None:
        if folder not in self._listed:
            self._listed[folder] = self._tree(folder, self._ask("find", folder))

    def _tree(self, root: str, infos: list[dict[str, Any]]) -> list[Entry]:
        """The children of `root`. Those of the folders below it are remembered."""
        tree: dict[str, dict[Entry, None]] = {root: {}}
        for entry in (self._entry(info) for info in infos if len(info["name"].rstrip("/")) > len(root)):
            if entry.kind == "folder":
                tree.setdefault(entry.path, {})
            child = entry
            while len(child.path) > len(root):
                parent = child.path.rpartition("/")[0]
                tree.setdefault(parent, {})[child] = None
                child = Entry(parent, "folder")
        children = list(tree.pop(root))
        self._listed |= {folder: list(entries) for folder, entries in tree.items()}
        return children


class _Archive(_ObjectStore):
    threads = 0

    def __init__(self, client: Client, archive: File | None) -> None:
        super().__init__(client)
        self._archive = archive

    def name(self, path: str) -> str:
        return super().name(path) + (f"::{self._archive.name}" if self._archive else "")

    def is_folder(self, path: str) -> bool:
        return not path or super().is_folder(path)

    def enclosing(self, folder: str) -> list[str]:
        return list(dict.fromkeys([*super().enclosing(folder), ""]))

    def children(self, folder: str) -> list[Entry]:
        self._list_below("")
        dotted = [] if folder else self._listed.get(".", [])  # As `tar -C folder .` names them.
        return self._listed.get(folder.lstrip("/"), []) + dotted

    def has_folder(self, parent: str, name: str) -> bool:
        return any(entry.kind == "folder" and entry.name == name for entry in self.children(parent))

    def _file(self, path: str, info: Mapping[str, Any]) -> RemoteFile:
        file = replace(super()._file(path, info), archive=self._archive)
        if info.get("CRC"):
            version = f"{file.size}:{info['CRC']}"
            return replace(file, version=version, stable=version)
        # Archives that are built to be reproducible give every member one date.
        return replace(file, version=f"{file.size}:{self._archive.version if self._archive else uuid.uuid4()}")


class _Hub(_ObjectStore):
    """One commit of a Hugging Face repository. Its files cannot change, so no read needs a listing to check that."""

    threads = 0  # Each would ask for the same listing.
    _fresh = False

    def __init__(self, client: Client, root: str, commit: str) -> None:
        super().__init__(client)
        self._given_root, self._root = root, f"{root.partition('@')[0]}@{commit}"

    @classmethod
    def at(cls, client: Client, path: str, commits: dict[str, str]) -> "_Hub | None":
        """None for what has no commits, such as a bucket."""

        def resolve(system: Any) -> "_Hub | None":
            from huggingface_hub import HfApi  # noqa: PLC0415 - Only hf:// needs it.

            found = system.resolve_path(path) if hasattr(system, "resolve_path") else None
            if found is None or not hasattr(found, "repo_id"):
                return None
            root = path.removesuffix(found.path_in_repo).rstrip("/")
            if root not in commits:
                hub = HfApi(endpoint=system.endpoint, token=system.token)
                commits[root] = (
                    hub.repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision).sha or ""
                )
            return cls(client, root, commits[root]) if commits[root] else None

        return client.call(f"hf://{path}", resolve)

    def pinned(self, path: str) -> str:
        return self._root + path.removeprefix(self._given_root)

    def name(self, path: str) -> str:
        return f"hf://{self._given_root}{path.removeprefix(self._root)}"

    def enclosing(self, folder: str) -> list[str]:
        return [path for path in super().enclosing(folder) if path.startswith(self._root)]

    def _file(self, path: str, info: Mapping[str, Any]) -> RemoteFile:
        # By default each read would fetch 5 MB more than it asks for.
        return replace(super()._file(path, info), immutable=True, read_options={"cache_type": "none"})


class _Http(_Remote):
    """A folder is a page of links. Any page may have some, so only a glob is taken as the wish to follow them."""

    def name(self, path: str) -> str:
        return urls.public(path)

    def is_pattern(self, path: str) -> bool:
        return "?" not in path and super().is_pattern(path)

    def matches(self, name: str, pattern: str) -> bool:
        return super().matches(name, pattern) or super().matches(unquote(name), pattern)

    def is_folder(self, path: str) -> bool:
        return False

    def has_folder(self, parent: str, name: str) -> bool:
        return super().has_folder(parent, name) if parent in self._listed else bool(self.children(f"{parent}/{name}"))

    def enclosing(self, folder: str) -> list[str]:
        return super().enclosing(folder)[:-2]

    def _list(self, folder: str) -> list[Entry]:
        found: dict[Entry, None] = {}
        for info in self._ask("ls", f"{folder}/"):
            name = info["name"].removeprefix(f"{folder}/").removeprefix("./").rstrip("/")
            if name and not re.search(r"[/?#]", name):  # Other links sort the page, or lead elsewhere.
                found[Entry(f"{folder}/{name}", "folder" if info["name"].endswith("/") else "file")] = None
        return list(found)

    def _file(self, path: str, info: Mapping[str, Any]) -> RemoteFile:
        name, is_html = self.name(path), info.get("mimetype") == "text/html" and info["size"] != 0
        # Scripts send data under the type of HTML too, so the contents decide.
        if is_html and not re.search(r"\.html?$", name, re.IGNORECASE):
            head = self._client.call(name, lambda system: system.cat_file(path, start=0, end=1024))
            if _HTML.match(head):
                raise ValueError(
                    f"{name} is a web page, such as a folder's index or a login form, and not a data file. For "
                    f'the files that an index links to, give a glob such as "{name}/*.csv"; or give their URLs.'
                )
        file = super()._file(path, info)
        probed = file.size > _PROBED_BYTES and "http" in self._client.protocols
        if probed and not self._client.call(name, lambda system: _serves_ranges(system, path, file.size)):
            raise no_ranges(name)
        return file


def _serves_ranges(system: Any, path: str, size: int) -> bool:
    """Unlike `cat_file`, this finds out without taking the whole file into memory."""
    with system.open(path, size=size, block_size=1, cache_type="none") as stream:
        stream.seek(1)
        try:
            stream.read(1)
        except ValueError:
            return False
    return True
