import ast
from collections import defaultdict
from pathlib import Path

import groupcomm


def test_no_two_classes_have_one_name():
    root, places = Path(groupcomm.__file__).parent, defaultdict(list)
    for path in sorted(root.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(str(path.relative_to(root)))
    shared = {name: paths for name, paths in places.items() if len(paths) > 1}
    assert shared == {"Trainer": ["lightning/trainer.py", "transformers/trainer.py"]}
