"""One side of `training.py`, which starts it: train until stopped, and report each step in llm.c's words.

Both sides read the same prose and use the same AdamW, with no clipping, decay or dropout, so their losses compare.
"""

import argparse
import time
from collections.abc import Callable
from itertools import count, cycle, islice
from pydoc_data.topics import topics

Step = Callable[[list[list[int]]], float]
Encode = Callable[[str], list[int]]
LEARNING_RATE = 1e-4
PROSE_CHARACTERS = 60_000


def with_qcandle(model: str, rank: int | None, threads: int) -> tuple[Step, Encode]:
    import qcandle  # only here, so that it takes none of the other side's memory

    trainer = qcandle.Trainer(model, rank=rank, learning_rate=LEARNING_RATE, max_gradient_norm=None, threads=threads)
    return trainer.step, trainer.tokenizer.encode


def with_torch(model: str, rank: int | None, threads: int) -> tuple[Step, Encode]:
    import torch
    import transformers

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if rank is not None:
        import peft

        network = peft.get_peft_model(network, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))
    network.eval()  # which only turns dropout off
    learned = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(learned, lr=LEARNING_RATE, weight_decay=0.0, fused=True)

    def step(batch: list[list[int]]) -> float:
        ids = torch.tensor(batch)
        logits = network(input_ids=ids[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        del logits  # the backward pass does not need them
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step, transformers.AutoTokenizer.from_pretrained(model).encode


ENGINES = {"qcandle": with_qcandle, "PyTorch": with_torch}


def prose() -> str:
    """English that every Python has: its own language reference."""
    return " ".join(" ".join(topics.values()).split())[:PROSE_CHARACTERS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("model")
    parser.add_argument("--rank", type=int, help="of the adapter; without one, every weight is trained")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--length", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    given = parser.parse_args()

    step, encode = ENGINES[given.engine](given.model, given.rank, given.threads)
    ids = cycle(encode(prose()))
    for number in count():
        batch = [list(islice(ids, given.length + 1)) for _ in range(given.batch)]  # the last id is only a target
        start = time.perf_counter()
        loss = step(batch)
        print(f"step {number}: train loss {loss:f} (took {(time.perf_counter() - start) * 1000:f} ms)", flush=True)


if __name__ == "__main__":
    main()
