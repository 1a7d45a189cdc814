import json
from pathlib import Path

import garments
import hydra
import torch


@hydra.main(".", "by_hydra", version_base="1.3")
def main(config):
    torch.manual_seed(0)
    loss = garments.fit(garments.Classifier(**config.model), config.data.root)
    with Path("grid.jsonl").open("a") as file:
        print(json.dumps([loss, list(config.model.values())]), file=file)


main()
