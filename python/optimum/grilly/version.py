from plancha import __version__

__all__ = ["__version__"]
