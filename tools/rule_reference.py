"""Prints docs/rules.md, from the text that `crosstrain explain` gives."""

from crosstrain import rules


def page() -> str:
    sections = [f"## {rule}\n\n{rules.explanation(rule)}\n" for rule in rules.ids()]
    return "\n".join(["# Rules\n\n`make docs` writes this page from the rules' own files.\n", *sections])


if __name__ == "__main__":
    print(page(), end="")
