"""For the reference: a method is public only if its class's docstring names it, as in `.name`."""

import griffe


class OnlyNamedMethods(griffe.Extension):
    def on_class_members(self, *, cls, **_):
        text = cls.docstring.value if cls.docstring else ""
        for name in list(cls.members):
            if name != "__init__" and f"`.{name}`" not in text and _is_method(cls.members[name]):
                cls.del_member(name)


def _is_method(member):
    return member.is_function or "property" in member.labels
