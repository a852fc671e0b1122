"""A remote app: it runs its code when its site orders that, and holds none of the rules."""
