// The proxy as some container sandboxes run it: /proc does not list what an epoll descriptor watches.
import fs from "node:fs";
import { syncBuiltinESMExports } from "node:module";

const { readFileSync } = fs;
fs.readFileSync = (path, ...rest) => (String(path).includes("/fdinfo/") ? "" : readFileSync(path, ...rest));
syncBuiltinESMExports();
await import("../../src/main.ts");
