import pytest
from store_checks import (
    FULL,
    OK,
    check_acts_as_a_dict,
    check_kill_in_mid_transfer,
    statuses,
)
from store_servers import MooncakeMaster, with_mooncake

from kvcache.stores import open_store


def use_and_kill(folder):
    with MooncakeMaster(folder) as master:
        store = open_store(master.url)
        assert statuses(store.put(["a"], [b"1"])) == [FULL]
        lender = master.lend(64 << 20)
        check_acts_as_a_dict(store, shortest=1)
        assert statuses(lender.exists(["a"])) == [OK]
        assert statuses(store.put(["large"], [bytes(20 << 20)])) == [OK]
        small = open_store(f"{master.url}?local_buffer_size={16 << 20}")
        for answer in small.put(["b"], [bytes(20 << 20)]) + small.get(["large"], 20 << 20):
            assert "local_buffer_size" in answer.error
        check_kill_in_mid_transfer(store, master.kill)
        with pytest.raises(ConnectionError, match="could not join"):
            open_store(master.url)


def test_mooncake_acts_as_a_dict_until_its_master_dies(tmp_path, monkeypatch):
    monkeypatch.setenv("MC_STORE_CLIENT_SETUP_RETRIES", "1")
    with_mooncake(use_and_kill, tmp_path)
