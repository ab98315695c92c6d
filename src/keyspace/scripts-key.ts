import { RECORD_SLOT, reservedKey } from "./stored-names.ts";

/** A hash in the backend's database 0: the text of each script that SCRIPT LOAD was given, by its SHA1. */
export const SCRIPTS_KEY = reservedKey(RECORD_SLOT, "scripts");
