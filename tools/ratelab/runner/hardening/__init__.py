"""`ratelab harden`: measures mitigations under faults, and writes the smallest that meets a goal as a patch."""
