"""Answer multiple-choice questions by scoring each option: `python examples/multiple_choice.py MODEL`."""

import sys

import qcandle

QUESTIONS = {
    "The capital of France is": [" Berlin", " Paris", " Madrid"],
    "Water freezes when it gets very": [" hot", " loud", " cold"],
}

model = qcandle.load(sys.argv[1])
for question, options in QUESTIONS.items():
    scores = model.score(question, options)  # the question is read once
    logprob, best = max((score.logprob, option) for score, option in zip(scores, options, strict=True))
    print(f"{question}{best} ({logprob:.2f})")
