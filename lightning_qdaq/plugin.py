def callbacks() -> list[object]:
    return []
