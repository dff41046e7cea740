"""Which set of weights each robot gets, in a family that has several."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from paddle_embodied.core.errors import brief, require, unknown
from paddle_embodied.robots.embodiment import Embodiment


@dataclass(frozen=True)
class SlotTable:
    count: int
    setting: str  # gives one robot its slot, with {} for the robot's name
    free: Sequence[int]  # those that new robots may take, in order
    by_name: Mapping[str, int] = field(default_factory=dict)  # of robots in the published weights
    by_tag: Mapping[str, int] = field(default_factory=dict)  # likewise, for `RobotConfig.known_as`
    climbs: bool = False  # whether those above all trained ones come first, since a folder names only its own
    in_name_order: bool = True  # or else new robots choose in the order of their datasets

    def of_tag(self, tag: str | None) -> int | None:
        if tag is not None and self.by_tag and tag not in self.by_tag:
            raise unknown("embodiment tag (for one of your own, set its slot too):", tag, self.by_tag)
        return self.by_tag.get(tag or "")

    def filled(self, embodiments: Sequence[Embodiment], trained: Collection[int] = ()) -> list[Embodiment]:
        """A robot without a slot takes its published one, or else the next that no robot has `trained`."""
        slots = {own.name: self._chosen(own) for own in embodiments}
        new = [name for name in (sorted(slots) if self.in_name_order else slots) if slots[name] is None]
        free = [slot for slot in self.free if slot not in {*trained, *slots.values()}]
        free.sort(key=lambda slot: self.climbs and slot < max(trained, default=0))
        require(
            len(new) <= len(free),
            f"Of the model's {self.count} slots, {len(free)} are free for {brief(new)}. Give each robot one with "
            f"{self.setting.format('NAME')}=N. Robots may share one.",
        )
        slots |= dict(zip(new, free, strict=False))
        for name, slot in slots.items():
            require(
                slot in range(self.count), f"{self.setting.format(name)} is {slot}. Choose from 0 to {self.count - 1}."
            )
        return [own.replace(slot=slots[own.name]) for own in embodiments]

    def _chosen(self, own: Embodiment) -> int | None:
        tag = own.config.known_as()
        return own.slot if own.slot is not None else self.of_tag(tag) if tag else self.by_name.get(own.name)
