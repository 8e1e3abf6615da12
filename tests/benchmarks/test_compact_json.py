import json

from benchmarks.compact_json import with_compact_json
from caravan.chat.request import Constraint
from caravan.cli.bench.workloads import build_workload
from tests.chat.helpers import allows, chat_model

TICKET = {
    "customer": {"full_name": 'A "B"', "delivery_city": "", "preferred_contact_channel": "post"},
    "order": {"reference_number": 99999, "product_name": "x" * 30, "quantity_ordered": 0},
    "problem_category": "billing",
    "refund_requested": True,
    "urgency_level": "low",
}


def test_the_peers_grammar_takes_what_the_schema_does_but_for_blanks():
    conversation = with_compact_json(build_workload("extract")).conversations[0]
    model = chat_model(None)
    grammar = model.compile(Constraint("grammar", conversation.grammar, "grammar"))
    compact = json.dumps(TICKET, separators=(",", ":"))
    assert allows(grammar, compact)
    for old, new in [(":", ": "), ("99999", "100000"), ("xx", "xxx"), ("low", "slow")]:
        assert not allows(grammar, compact.replace(old, new, 1))
