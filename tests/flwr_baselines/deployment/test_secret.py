from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from flwr_baselines.deployment.secret import secret_in


def test_sites_that_start_together_in_one_folder_get_one_secret():
    folders = [Path(f"state-{number}") for number in range(20)]
    with ThreadPoolExecutor(4) as pool:
        for folder in folders:
            assert set(pool.map(secret_in, [folder] * 4)) == {secret_in(folder)}
    assert len({*map(secret_in, folders)}) == len(folders)
