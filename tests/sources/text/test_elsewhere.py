"""Text on a real S3 server, and text decoded by Dask workers."""

import gzip

import pytest

import gpu_shuffle as gs
from tests.sources.text.reading import save, values, word_tokenizer
from tests.support import data, s3

pytestmark = pytest.mark.slow

CSV = "key,text\n" + "".join(f"{i},{'a b c d'[: i % 8]}\n" for i in range(3000))


def test_files_on_s3_read_as_local_ones_do(tmp_path):
    pytest.importorskip("s3fs")
    with s3.serve(s3.moto_command, tmp_path) as (port, client):
        for name, contents in {"1.csv": CSV.encode(), "2.csv.gz": gzip.compress(CSV.encode())}.items():
            client.put_object(Bucket="data", Key=f"text/{name}", Body=contents)
            save(tmp_path / "text", contents, name)
        for kind in (gs.Csv, gs.Text):
            remote = kind("s3://data/text", storage_options=s3.options(port))
            assert values(remote, cache_dir=tmp_path) == values(kind(tmp_path / "text"))
    assert not any(s3.SECRET in path.read_text() for path in tmp_path.glob("*.survey.json"))


def test_a_cluster_gives_the_batches_of_one_process(tmp_path):
    pytest.importorskip("distributed")
    pytest.importorskip("tokenizers")
    from tests.engines.cluster.support import local_cluster

    path = save(tmp_path, CSV)
    cases = [
        (gs.Csv([path, path]), {"key": "key", "ids": gs.Padded("text", tokenizer=word_tokenizer())}),
        (gs.Text(path), {"ids": gs.Ragged("text", tokenizer=lambda text: text.encode())}),
        (gs.Windows(path, "text", 16, tokenizer=word_tokenizer()), None),
    ]
    with local_cluster(2) as client:
        for source, columns in cases:
            with gs.Loader(source, 100, columns=columns, device="cpu", engine=gs.Cluster(client)) as loader:
                assert data.exact(list(loader)) == data.exact(
                    list(gs.Loader(source, 100, columns=columns, device="cpu"))
                )
