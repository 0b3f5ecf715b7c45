"""The probe part: the interceptor, the jaxpr reader, and the probes and the diagnosis that are built on them."""
