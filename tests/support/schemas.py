def array_of(items):
    return {"type": "array", "items": items}


def chain(length, link=array_of):
    """d0 is made of d1, and so on."""
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"const": 7}}}
