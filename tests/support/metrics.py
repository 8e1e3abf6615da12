"""Reads what /metrics answers."""

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, response):
        assert response.status_code == 200, response.text
        self.text = response.text
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels. There must be one."""
        named = [sample for sample in self.samples if sample.name == f"caravan_{name}"]
        values = [sample.value for sample in named if labels.items() <= sample.labels.items()]
        assert values, f"no {name} has {labels}"
        return sum(values)

    def counters(self):
        """Every series that may only grow."""
        return {
            (sample.name, *sorted(sample.labels.items())): sample.value
            for family in self.families
            if family.type in ("counter", "histogram")
            for sample in family.samples
        }
