"""The side of the gateway that answers clients and guards their writes."""
