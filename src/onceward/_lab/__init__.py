"""Tools that test and judge. Nothing that runs in production imports them."""
