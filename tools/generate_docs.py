"""Writes docs/configuration.md from the config dataclasses. A test fails if it is out of date."""

import collections
import dataclasses
import importlib
import pkgutil
import typing
from pathlib import Path

from paddle_embodied import models
from paddle_embodied.api.configs import family_class
from paddle_embodied.core.config import DataConfig, MixedDataset, ModelConfig, ReaderConfig, TrainingConfig
from paddle_embodied.evaluation import benchmarks

PAGE = Path(__file__).resolve().parents[1] / "docs" / "configuration.md"
INTRODUCTION = """# Configuration

<!-- Written by tools/generate_docs.py. -->

A run has three sections: `model`, `data` and `training`. Later sources win: the defaults below, a YAML file
(`--model-name` picks one from `configs/`, `-c` your own), flags, then `section.key=value` arguments.
A [starting checkpoint](published_policies.md#fine-tune-again) supplies the model settings that you leave unset.
Each `training` key is also a flag: `train_iters` is `--train-iters`, and a switch has a `--no-` form.

```yaml
base: pi05                    # a shipped name, or another file beside this one
imports: [my_package]         # modules, files or folders that register a family, trainer or reader
model: {action_horizon: 10}
data: {cameras: [top, wrist]}
training:
  dataset_path: ${env:ROBOT_DATA,/data/robot}   # an environment variable, with a default
  lr_base: 5e-5
```

An unknown key, a key set twice or a value of the wrong type is an error. A file may hold 1,000,000 values.
Relative paths start at the working directory. `imports` runs code, so read a file from someone else before you use it.

A model key marked **Robot** [belongs to a robot](embodiments.md), and passes to a later run only for that robot.
One marked **Not inherited** never passes to a later run. [Network sizes](#network-sizes) come last.
"""
# These count as sizes, and so does each section whose class is called `...Size`.
SIZES = {"expert_mlp", "expert_width", "expert_width_multiplier", "hidden_width", "pixel_shuffle", "vocab_size"}
OWN_SECTION = 15  # families that alone share so many keys, as two versions of a model do, get a section for them


class Row(typing.NamedTuple):
    key: str
    default: str
    meaning: str
    size: type | None  # the class of sizes that it is a field of


def rows(kind, prefix="", without=None, base=None, is_robots=False):
    skipped = {field.name for field in dataclasses.fields(without)} if without else set()
    hints = typing.get_type_hints(kind)
    for field in dataclasses.fields(kind):
        if field.name in skipped or field.name in getattr(kind, "refused_settings", ()):
            continue
        default, hint = getattr(base, field.name, field.default), hints[field.name]
        # Where the free slots start holds for later robots too.
        of_robot = is_robots or field.metadata.get("robot", False) not in (False, "first_slot")
        if dataclasses.is_dataclass(default):
            yield from rows(type(default), f"{prefix}{field.name}.", base=default, is_robots=of_robot)
            continue
        marks = ["**Robot.**"] * of_robot + ["**Not inherited.**"] * (not field.metadata.get("inherit", True))
        text = " ".join([*marks, field.metadata.get("help", "")])
        if typing.get_origin(hint) is typing.Literal:
            text += " One of " + ", ".join(f"`{choice}`" for choice in typing.get_args(hint)) + "."
        is_unset = default in (None, (), "", {}, dataclasses.MISSING)
        shown = "" if is_unset else f"`{list(default) if isinstance(default, tuple) else default}`"
        yield Row(prefix + field.name, shown, text, kind if kind.__name__.endswith("Size") else None)


def table(heading, lines, columns=("Key", "Default", "Meaning")):
    cells = [columns, *([f"`{key}`", *rest] for key, *rest in lines)]
    head, *body = ("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in cells)
    return "\n".join([f"\n{heading}\n", head, "|---" * len(columns) + "|", *body, ""]) if body else ""


def by_key(owned):
    """From each owner's rows to each key's rows, by owner."""
    keys = collections.defaultdict(dict)
    for owner, own in owned.items():
        for row in own:
            keys[row.key][owner] = row
    return keys


def cell(values, names_owners=False):
    """Each different value once, after the owners that have it."""
    owners = collections.defaultdict(list)
    for owner, value in values.items():
        owners[value].append(owner)
    if len(owners) == 1 and not names_owners:
        return next(iter(owners))
    return "<br>".join(f"{', '.join(names)}: {value or 'unset'}" for value, names in owners.items())


def joined(key, owned, names_owners=False):
    defaults = cell({owner: row.default for owner, row in owned.items()}, names_owners)
    return key, defaults, cell({owner: row.meaning for owner, row in owned.items()})


def shared_then_own(owned, shared_heading, own_heading):
    """Each key once: among those that several owners have, or under its only owner."""
    keys = by_key(owned)
    counts = collections.Counter(map(tuple, keys.values()))
    groups = [group for group, count in counts.items() if len(group) == 1 or count >= OWN_SECTION]
    groups.sort(key=lambda group: (group[0], -len(group)))
    shared = [joined(key, keys[key], names_owners=True) for key in sorted(keys) if tuple(keys[key]) not in groups]
    page = table(shared_heading, shared)
    for group in groups:
        own = [joined(key, owners) for key, owners in keys.items() if tuple(owners) == group]
        page += table(own_heading.format(" and ".join(group)), own)
    return page


def sizes(owned):
    """A table for each kind of network, with a column for each place where a family uses it."""
    networks, others = collections.defaultdict(lambda: collections.defaultdict(list)), collections.defaultdict(list)
    for family, own in owned.items():
        for row in own:
            section, _, key = row.key.rpartition(".")
            if row.size:
                networks[row.size][f"{family} `{section}`"].append(row._replace(key=key))
            else:
                others[family].append(row)
    page = (
        "\n## Network sizes\n\nA starting checkpoint gives these. Set them only to train a network of another size.\n"
    )
    for kind, places in networks.items():
        name = kind.__name__.removesuffix("Size")
        if kind.__module__.startswith(models.__name__):
            name += " of " + " and ".join(place.split()[0] for place in places)
        lines = [
            (key, *(row.default for row in own.values()), joined(key, own)[-1]) for key, own in by_key(places).items()
        ]
        page += table(f"### {name}", lines, ("Key", *places, "Meaning"))
    return page + table("### Other sizes", [joined(*item, names_owners=True) for item in by_key(others).items()])


def is_size(row):
    return row.size or row.key.removeprefix("model.") in SIZES


def render():
    families, simulators = {}, {}
    for module in pkgutil.iter_modules(models.__path__):
        if not module.name.startswith("_"):
            family = family_class(module.name)
            families[module.name] = [
                *rows(family.config_class, "model.", ModelConfig),
                *rows(family.data_config_class, "data.", DataConfig),
            ]
    for module in pkgutil.iter_modules(benchmarks.__path__):
        adapter = importlib.import_module(f"{benchmarks.__name__}.{module.name}").Adapter
        simulators[module.name] = list(rows(adapter.options_class))
    common = {
        "training": rows(TrainingConfig),
        "data": [*rows(DataConfig), *rows(MixedDataset, "mixture[].", ReaderConfig)],
        "model, for every family": rows(ModelConfig, "model."),
    }
    settings = {name: [row for row in own if not is_size(row)] for name, own in families.items()}
    return "".join(
        [
            INTRODUCTION,
            *(table(f"## {heading}", [row[:3] for row in own]) for heading, own in common.items()),
            shared_then_own(settings, "## Keys that several families have", "## {}"),
            shared_then_own(simulators, "## eval, for several benchmarks", "## eval --benchmark {}"),
            sizes({name: list(filter(is_size, own)) for name, own in families.items()}),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
