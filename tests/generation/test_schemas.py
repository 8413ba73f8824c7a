"""No schema ends the process, and one that is within the limits is enforced."""

import sys
from functools import reduce

import pytest
from support.processes import run_python
from support.schemas import array_of, chain

from qcandle import QcandleError

TOO_MUCH = {
    r"2000 different \$refs": chain(3000, lambda part: {"allOf": [part]}),
    "nested more than 100 deep": reduce(lambda part, _: array_of(part), range(600), {}),
    "200000 values": {"enum": list(range(200_001))},
    "10000 required": {"required": [str(n) for n in range(10_001)]},
    "200 different patterns": {"patternProperties": {f"^{n}x": {} for n in range(201)}},
    "20000 characters": {"pattern": "(" * 20_000 + ")" * 20_000},
}


@pytest.mark.parametrize("saying", TOO_MUCH)
def test_each_limit_is_named(model, saying):
    with pytest.raises(QcandleError, match=saying):
        model.stream("x", json_schema=TOO_MUCH[saying])


def test_the_deepest_schema_allowed_needs_no_stack_of_the_callers(talker_path, project):
    program = """if True:
        import sys, threading, qcandle
        from support.schemas import chain
        model = qcandle.load(sys.argv[1])
        schema = chain(1999, lambda part: {"allOf": [{"allOf": [part]}]})
        threading.stack_size(1 << 20)
        threading.Thread(target=lambda: print(model.generate("x", json_schema=schema).text)).start()
    """
    assert run_python("-c", program, talker_path, cwd=project / "tests").stdout == "7\n"


def test_without_llguidance_only_schemas_are_refused(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert model.generate("x", max_tokens=1).prompt_tokens
    with pytest.raises(QcandleError, match='pip install "llguidance'):
        model.generate("x", json_schema={})
