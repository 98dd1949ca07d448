import lenstap as lt
from tests.cli.test_capture import lenstap
from tests.instrument.store.runs import assert_planted, store


def test_a_run_is_described_reindexed_and_packed(tmp_path):
    run = store(tmp_path / "run", range(4), recipe={"data": "\x1b[2J"})
    (run.path / "index.h5").unlink()
    printed = lenstap("inspect", run.path)
    assert "62 tokens in steps 0 to 3" in printed and "ln_final.hook_out" in printed
    assert "--reindex" in printed and "\x1b" not in printed and "\\x1b[2J" in printed
    assert "--reindex" not in lenstap("inspect", run.path, "--reindex", "--pack", tmp_path / "a.h5")
    assert "Every checksum is right" in lenstap("inspect", tmp_path / "a.h5")
    assert_planted(lt.load(tmp_path / "a.h5"), range(4))
    assert "exists already" in lenstap(
        "inspect", run.path, "--pack", tmp_path / "a.h5", exit_code=2
    )
    assert "no lenstap run" in lenstap("inspect", tmp_path, exit_code=2)


def test_damaged_shards_are_named_and_the_rest_can_be_packed(tmp_path):
    run = store(tmp_path / "run", range(4))
    shards = sorted(run.path.glob("shard-*"))
    data = bytearray(shards[2].read_bytes())
    data[len(data) // 2] ^= 1
    shards[2].write_bytes(data)
    shards[3].unlink()
    printed = lenstap("inspect", run.path, exit_code=1)
    assert [shard.name in printed for shard in shards] == [False, False, True, True]
    lenstap("inspect", run.path, "--skip-damaged", "--pack", tmp_path / "rest.h5")
    assert_planted(lt.load(tmp_path / "rest.h5"), range(2))
