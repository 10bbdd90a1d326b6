import torch
import torch.distributed.checkpoint as dcp

from longstraw.compat.compression import compressing_writer_options


def test_the_options_compress_and_the_stock_reader_undoes_that(tmp_path):
    saved, loaded = {"weight": torch.ones(100_000)}, {"weight": torch.zeros(100_000)}
    dcp.save(saved, storage_writer=dcp.FileSystemWriter(tmp_path, **compressing_writer_options()), no_dist=True)
    dcp.load(loaded, storage_reader=dcp.FileSystemReader(tmp_path), no_dist=True)
    assert sum(path.stat().st_size for path in tmp_path.glob("*.distcp")) < saved["weight"].nbytes / 20
    assert torch.equal(loaded["weight"], saved["weight"])
