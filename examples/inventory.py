class Inventory:
    """Counts the items in a warehouse."""

    def __init__(self):
        self.counts = {}

    def add(self, name: str, quantity: int = 1) -> None:
        """Put some of an item on the shelf."""
        if quantity <= 0:
            raise ValueError("quantity must be positive")
        self.counts[name] = self.counts.get(name, 0) + quantity

    def remove(self, name: str, quantity: int = 1) -> None:
        """Take some of an item off the shelf."""
        if self.counts.get(name, 0) < quantity:
            raise ValueError(f"not enough {name} in stock")
        self.counts[name] -= quantity
        if self.counts[name] == 0:
            del self.counts[name]

    def running_low(self, threshold: int = 5) -> list[str]:
        """List the items that should be ordered soon."""
        return sorted(name for name, count in self.counts.items() if count < threshold)
