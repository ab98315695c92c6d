export { until } from "../../src/cli/local/until.ts";
