"""Contextual environments: the interface, its wrappers, adapters to other libraries, and simulators."""
