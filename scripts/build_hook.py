"""Build the flat files into the one package `prompt_lookup`, so that `model` stays a free name."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["dependencies"] = Path(self.root, "requirements.txt").read_text().splitlines()


class Package(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("An editable install is not possible; run the files in the checkout.")
        sources = {path.stem: path for path in Path(self.root).glob("*.py")}

        def imports(name: str) -> list[str]:
            found = re.findall(r"(?m)^ *from (\w+) import", sources[name].read_text("utf-8"))
            return [module for module in found if module in sources]

        modules = ["prompt_lookup", "main", "convert"]
        for name in modules:  # grows until it has everything that those three import
            modules += sorted(set(imports(name)) - set(modules))

        self._folder = TemporaryDirectory()
        package = Path(self._folder.name)
        own_import = re.compile(rf"(?m)^( *from )({'|'.join(modules)})( import)")
        for name in modules:
            text = own_import.sub(r"\1.\2\3", sources[name].read_text("utf-8"))
            file_name = "__init__.py" if name == "prompt_lookup" else f"{name}.py"
            (package / file_name).write_text(text, "utf-8")
        (package / "py.typed").touch()
        build_data["force_include"][str(package)] = "prompt_lookup"
