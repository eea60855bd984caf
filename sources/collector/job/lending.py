"""Lets a job import kinestream from the agent's environment, if its own has none."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class Lender:
    """The last of the finders."""

    def find_spec(self, name: str, _path: object, _target: object = None) -> ModuleSpec | None:
        if name != "kinestream":
            return None
        from importlib.util import spec_from_file_location

        root = os.path.abspath(os.path.join(os.path.dirname(__file__), *[os.pardir] * 3))
        api = os.path.join(root, "api")  # only in a checkout
        folders = [api, root] if os.path.isdir(api) else [root]
        first = os.path.join(folders[0], "__init__.py")
        return spec_from_file_location(name, first, submodule_search_locations=folders)
