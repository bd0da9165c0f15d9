"""The two methods by which Keras saves and loads an activation."""

from typing import Any


class KerasConfig:
    def get_config(self) -> dict[str, Any]:
        from ogive.keras import describe

        return describe(self)

    @staticmethod
    def from_config(config: dict[str, Any]) -> Any:
        from ogive.keras import restore

        return restore(config)
