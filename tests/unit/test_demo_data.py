import gzip

import pytest

from examples import fashion_mnist

NAME = "t10k-labels-idx1-ubyte.gz"


def test_a_download_must_match_its_checksum(tmp_path):
    (tmp_path / NAME).write_bytes(gzip.compress(b"other labels"))
    with pytest.raises(SystemExit, match="fails its checksum"):
        fashion_mnist.fetch(NAME, tmp_path / "not installed", tmp_path.as_uri())


@pytest.mark.skipif(not fashion_mnist.DEBIAN.exists(), reason="needs dataset-fashion-mnist")
@pytest.mark.parametrize("name", fashion_mnist.SHA256)
def test_the_checksums_are_those_of_debians_copy(tmp_path, name):
    downloaded = fashion_mnist.fetch(name, tmp_path, fashion_mnist.DEBIAN.as_uri())
    assert downloaded == fashion_mnist.fetch(name)
