"""Every use of aiokafka's private API. Check this subpackage when upgrading aiokafka."""
