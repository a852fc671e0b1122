from support.typescript import dev_site, node, package

__all__ = ["dev_site", "node", "package"]
