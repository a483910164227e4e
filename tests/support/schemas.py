def record(required=None, **properties):
    """An object schema with only these properties, all of which are required unless `required` lists fewer."""
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties] if required is None else required,
        "additionalProperties": False,
    }
