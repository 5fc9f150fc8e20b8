"""The server side of the review page, on which people confirm or correct the classes of particles."""
