// Swagger UI. The spec is guarded, so this fetches it with the key that the dashboard keeps too.

import { call, currentKey } from "./api.js";
import { byId } from "./dom.js";
import { askForKey, onKey } from "./unlock.js";

async function load() {
  const spec = await call("openapi.json")
    .then((response) => response.json())
    .catch((error) => error);
  byId("unlock").hidden = byId("problem").hidden = true;
  if (spec.status === 401) {
    askForKey();
  } else if (spec instanceof Error) {
    byId("problem").textContent = `The API's description could not be loaded: ${spec.message}`;
    byId("problem").hidden = false;
  } else {
    show(spec);
  }
}

function show(spec) {
  // Only the browser knows under which prefix a proxy has put the server.
  const servers = [{ url: new URL(".", location).href.slice(0, -1) }];
  const swagger = SwaggerUIBundle({
    domNode: byId("swagger"),
    spec: { ...spec, servers },
    deepLinking: true,
    defaultModelExpandDepth: 2, // so that each field shows its description
    defaultModelsExpandDepth: -1, // a list of every schema would only repeat the routes
    validatorUrl: null, // it would send the spec to swagger.io
    onComplete: () => currentKey() && swagger.preauthorizeApiKey("bearer", currentKey()),
  });
}

document.documentElement.classList.toggle("dark-mode", matchMedia("(prefers-color-scheme: dark)").matches);
onKey(load);
load();
